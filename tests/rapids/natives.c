/* Replaces the native libraries of a real RAPIDS jar, so that its Java and Scala code can start on
 * the simulated GPU. Devices and pools go to the simulated card. No SQL can run. */
#include <jni.h>
#include <stddef.h>

int cudaGetDeviceCount(int *count);
int cudaSetDevice(int ordinal);
int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
int cudaMalloc(void **pointer, size_t bytes);
int cudaFree(void *pointer);
const char *cudaGetErrorString(int status);

#define CUDF(method, ...) Java_ai_rapids_cudf_##method(JNIEnv *env, jclass owner, ##__VA_ARGS__)

static void fail(JNIEnv *env, const char *message) {
  (*env)->ThrowNew(env, (*env)->FindClass(env, "java/lang/IllegalStateException"), message);
}

static int succeeded(JNIEnv *env, int status) {
  if (status != 0) fail(env, cudaGetErrorString(status));
  return status == 0;
}

static jlong take_pool(JNIEnv *env, jlong bytes) {
  void *pool = NULL;
  succeeded(env, cudaMalloc(&pool, bytes));
  return (jlong)pool;
}

jint CUDF(Cuda_getDeviceCount) {
  int count = 0;
  succeeded(env, cudaGetDeviceCount(&count));
  return count;
}

void CUDF(Cuda_setDevice, jint ordinal) { succeeded(env, cudaSetDevice(ordinal)); }
void CUDF(Cuda_freeZero) { succeeded(env, cudaFree(NULL)); }

jobject CUDF(Cuda_memGetInfo) {
  size_t free_bytes, total_bytes;
  if (!succeeded(env, cudaMemGetInfo(&free_bytes, &total_bytes))) return NULL;
  jclass info = (*env)->FindClass(env, "ai/rapids/cudf/CudaMemInfo");
  jmethodID constructor = (*env)->GetMethodID(env, info, "<init>", "(JJ)V");
  return (*env)->NewObject(env, info, constructor, (jlong)free_bytes, (jlong)total_bytes);
}

jlong CUDF(Rmm_newCudaAsyncMemoryResource, jlong bytes) { return take_pool(env, bytes); }
jlong CUDF(Rmm_newArenaMemoryResource, jlong parent, jlong bytes) { return take_pool(env, bytes); }
jlong CUDF(Rmm_newPoolMemoryResource, jlong parent, jlong bytes) { return take_pool(env, bytes); }

/* A background thread copies time zones to the device. RAPIDS survives an exception there, but a
 * missing function would be an Error, which ends an executor. */
void CUDF(Cuda_asyncMemcpyOnStream) { fail(env, "this device holds no data"); }
void CUDF(Cuda_memcpyOnStream) { fail(env, "this device holds no data"); }

/* The other calls that start-up makes get a fixed answer, whatever their arguments and type.
 * RAPIDS's task hooks and shutdown need more: they fail, and Spark only logs that. */
#define CUDF_ANSWER(method, value) jlong Java_ai_rapids_cudf_##method(void) { return value; }
#define JNI_ANSWER(method, value) \
  jlong Java_com_nvidia_spark_rapids_jni_##method(void) { return value; }

/* A T4 under CUDA 13, and two limits that RAPIDS compares with its own. */
CUDF_ANSWER(Cuda_getDriverVersion, 13000)
CUDF_ANSWER(Cuda_getRuntimeVersion, 13000)
CUDF_ANSWER(Cuda_getComputeCapabilityMajor, 7)
CUDF_ANSWER(Cuda_getComputeCapabilityMinor, 5)
CUDF_ANSWER(Cuda_getDevice, 0)
CUDF_ANSWER(Cuda_isPtdsEnabled, JNI_TRUE)
JNI_ANSWER(DeviceAttr_isDeviceIntegrated, 0)
JNI_ANSWER(Hash_getMaxStackDepth, 8)
JNI_ANSWER(JSONUtils_getMaxJSONPathDepth, 16)

/* 1 serves as "true", as a handle that is never followed, and as no result. */
CUDF_ANSWER(Cuda_streamSynchronize, 1)
CUDF_ANSWER(NvtxRange_pop, 1)
CUDF_ANSWER(NvtxRange_push, 1)
CUDF_ANSWER(Rmm_allocInternal, 1)
CUDF_ANSWER(Rmm_configureDefaultCudfPinnedPoolSize, 1)
CUDF_ANSWER(Rmm_configureDefaultCudfPinnedPoolSizeImpl, 1)
CUDF_ANSWER(Rmm_free, 1)
CUDF_ANSWER(Rmm_initDefaultCudaDevice, 1)
CUDF_ANSWER(Rmm_newCudaMemoryResource, 1)
CUDF_ANSWER(Rmm_newEventHandlerResourceAdaptor, 1)
CUDF_ANSWER(Rmm_newLimitingResourceAdaptor, 1)
CUDF_ANSWER(Rmm_newTrackingResourceAdaptor, 1)
CUDF_ANSWER(Rmm_setCurrentDeviceResourceInternal, 1)
JNI_ANSWER(SparkResourceAdaptor_checkAndBreakDeadlocks, 1)
JNI_ANSWER(SparkResourceAdaptor_cpuDeallocate, 1)
JNI_ANSWER(SparkResourceAdaptor_createNewAdaptor, 1)
JNI_ANSWER(SparkResourceAdaptor_getCurrentThreadId, 1)
JNI_ANSWER(SparkResourceAdaptor_initializeLoggerNative, 1)
JNI_ANSWER(SparkResourceAdaptor_postCpuAllocSuccess, 1)
JNI_ANSWER(SparkResourceAdaptor_preCpuAlloc, 1)
