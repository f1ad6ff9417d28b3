package gpuarbiter.executor

import scala.collection.JavaConverters._

import org.apache.commons.lang3.exception.ExceptionUtils

/** Reads a failed task's error. Only its text comes from the worker, which may have had no lease. */
private[gpuarbiter] object PythonErrors {

  /** As PyTorch, CuPy, the CUDA runtime and driver, ONNX Runtime, cuBLAS, cuDNN and RMM word it. */
  private val OutOfMemory = List(
    "CUDA( error:| failure 2:)? out of memory",
    "torch\\.(cuda\\.)?OutOfMemoryError",
    "Out of memory allocating",
    "cudaErrorMemoryAllocation",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "Failed to allocate memory for requested buffer",
    "CU(BLAS|DNN)_STATUS_ALLOC_FAILED",
    "bad_alloc: "
  ).mkString("|").r

  /** The client's diagnosis.py adds this where the user gave the lease's size. */
  private val InSizedLease = "This was inside GPU lease"

  /** Whether Python ran out of GPU memory, other than in a lease whose size the user gave. */
  def ranOut(error: Throwable): Boolean =
    ExceptionUtils.getThrowableList(error).asScala.exists { cause =>
      cause.getClass.getSimpleName == "PythonException" && saysRanOut(s"${cause.getMessage}")
    }

  def saysRanOut(text: String): Boolean =
    OutOfMemory.findFirstIn(text).isDefined && !text.contains(InSizedLease)
}
