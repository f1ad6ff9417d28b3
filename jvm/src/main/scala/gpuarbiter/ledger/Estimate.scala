package gpuarbiter.ledger

import gpuarbiter.budget.Sizes.MiB

/** A size that has to be guessed. A request waits for the least, and takes more if there is room. */
private[ledger] final case class Wish(leastBytes: Long = 0, mostBytes: Long = 0) {
  def max(other: Wish): Wish =
    Wish(leastBytes.max(other.leastBytes), mostBytes.max(other.mostBytes))
}

/**
 * What an automatic lease should have in advance, for the memory that it cannot ask for as it goes.
 *
 * @param lease for its capped libraries
 * @param unseen beside those, for native libraries and child processes
 */
private[ledger] final case class Estimate(lease: Wish = Wish(), unseen: Wish = Wish()) {
  def max(other: Estimate): Estimate = Estimate(lease.max(other.lease), unseen.max(other.unseen))
}

private[ledger] object Estimate {
  private val FirstBytes = Terms.SmallestShareBytes

  /** PyTorch takes memory in segments, and cuBLAS takes a workspace from it. */
  private val LeastPaddingBytes = 256 * MiB

  /** @param liveBytes what the lease counts already, such as a model */
  def of(task: Task, size: Size.Auto, liveBytes: Long): Estimate = {
    import task.stage
    val restart = stage.restarts.get(task.info.partition)
    val lease = size.library match {
      case Library.CannotAsk => forTorch(task, liveBytes, elsewhere = restart.isEmpty)
      case _ if restart.exists(_.lease.mostBytes > 0) || size.moreBytes > 0 =>
        forGrowth(task, restart.fold(0L)(_.lease.mostBytes), liveBytes, size.moreBytes)
      case _ => Wish()
    }
    val unseen = if (stage.unseenBytes > 0) padded(stage.unseenBytes) else Wish()
    Estimate(lease, unseen).max(restart.getOrElse(Estimate()))
  }

  /** For the next attempt of a task that ran out of memory. */
  def afterRunningOut(task: Task): Estimate =
    if (task.estimatedBytes == 0)
      Estimate(unseen = enlarged(task.expectedBytes).max(Wish(FirstBytes)))
    else {
      val largest = Wish(0, padded(task.stage.history.mostUsedBytes).mostBytes)
      Estimate(enlarged(task.estimatedBytes).max(largest))
    }

  /** For the next attempt of a preempted task, so that it waits before it has a context. */
  def afterPreemption(task: Task): Estimate = {
    val bytes = task.cappedBytes
    Estimate(Wish(bytes, if (task.grownBytes > 0) 2 * bytes else bytes))
  }

  /**
   * A task that passes nine in ten of its stage is taken to be like the next larger one, and one
   * that passes the claim like the largest. Small allocations get
   * a step more, so that not each of them has to ask.
   */
  private def forGrowth(task: Task, restartBytes: Long, liveBytes: Long, moreBytes: Long) = {
    import task.stage.history
    val rare = history.claimBytes > 0 && task.peakBytes.max(restartBytes) > history.claimBytes &&
      task.estimatedBytes == 0
    val stepBytes = if (moreBytes < Terms.StepBytes) liveBytes + Terms.StepBytes else 0
    val (passed, ahead) = history.topSizes.partition(_ < liveBytes + moreBytes)
    val nextBytes = if (passed.isEmpty) 0 else ahead.headOption.getOrElse(0L)
    Wish(0, stepBytes.max(if (rare) history.largestBytes else nextBytes))
  }

  /** @param elsewhere any earlier attempts ran on other executors, and may have run out there */
  private def forTorch(task: Task, liveBytes: Long, elsewhere: Boolean): Wish = {
    val usedBytes = task.stage.history.usualUsedBytes
    val usual =
      if (usedBytes > 0) padded(usedBytes.max(liveBytes)) else Wish(liveBytes + FirstBytes)
    val attempts = if (elsewhere) task.info.attempt.min(Timing.MaxAttempts) else 0
    // A later batch of a task gets no less than an earlier one did.
    (0 until attempts)
      .foldLeft(usual)((w, _) => enlarged(w.leastBytes))
      .max(Wish(task.estimatedBytes))
  }

  private def padded(bytes: Long) = Wish(bytes, bytes + (bytes / 4).max(LeastPaddingBytes))

  private def enlarged(bytes: Long) = Wish(bytes * 3 / 2, bytes * 2)
}
