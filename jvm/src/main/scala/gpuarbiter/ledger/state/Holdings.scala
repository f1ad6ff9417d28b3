package gpuarbiter.ledger.state

/** Under what a worker's memory appeared, as far as that is known. */
private[ledger] final case class Owner(
    stageId: Option[Int],
    leaseName: Option[String],
    code: Option[String]) {

  /** Whether a lease counts memory that appeared under `other` as its own. */
  def includes(other: Owner): Boolean =
    stageId == other.stageId || leaseName == other.leaseName || code.isDefined && code == other.code
}

/**
 * What a worker has alive on the device, by owner, newest first. Only totals can be observed, so
 * growth goes to the owner of the moment, and what is freed is taken to be the newest.
 */
private[ledger] final case class Holdings(parts: List[Holdings.Part]) {
  import Holdings.Part

  /** In libraries that a lease caps, their caches aside. */
  def cappedBytes: Long = parts.map(_.cappedBytes).sum

  /** What only a reading shows: native libraries, private pools, children, a large context. */
  def untrackedBytes: Long = parts.map(_.untrackedBytes).sum

  def bytes: Long = cappedBytes + untrackedBytes

  def largestOwner: Option[Owner] = parts.sortBy(-_.bytes).headOption.map(_.owner)

  /** The same owners, with new totals. */
  def resized(owner: Owner, cappedBytes: Long, untrackedBytes: Long): Holdings = {
    var (capped, untracked) = (cappedBytes, untrackedBytes)
    val older = parts.reverse.map { part =>
      val left = Part(part.owner, part.cappedBytes.min(capped), part.untrackedBytes.min(untracked))
      capped -= left.cappedBytes
      untracked -= left.untrackedBytes
      left
    }
    val (same, others) = older.reverse.partition(_.owner == owner)
    val newest = Holdings(Part(owner, capped, untracked) :: same).merged(owner)
    Holdings((newest :: others).filter(_.bytes > 0))
  }

  def filter(keep: Owner => Boolean): Holdings = Holdings(parts.filter(part => keep(part.owner)))

  /** What a lease counts becomes its stage's, so that the stage's other leases count it too. */
  def adoptedBy(lease: Owner): Holdings = {
    val own = filter(lease.includes)
    val name = own.largestOwner.flatMap(_.leaseName).orElse(lease.leaseName)
    Holdings(
      (own.merged(lease.copy(leaseName = name)) :: parts.diff(own.parts)).filter(_.bytes > 0))
  }

  private def merged(owner: Owner) = Part(owner, cappedBytes, untrackedBytes)
}

private[ledger] object Holdings {
  final case class Part(owner: Owner, cappedBytes: Long, untrackedBytes: Long) {
    def bytes: Long = cappedBytes + untrackedBytes
  }

  val Empty: Holdings = Holdings(Nil)
}
