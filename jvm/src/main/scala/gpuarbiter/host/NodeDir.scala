package gpuarbiter.host

import java.io.{Closeable, IOException}
import java.nio.file.{FileAlreadyExistsException, Files, Path, StandardCopyOption}
import java.nio.file.LinkOption.NOFOLLOW_LINKS
import java.util.UUID

import scala.annotation.tailrec
import scala.collection.mutable
import scala.util.Try

/**
 * One executor's view of the folder where the executors of a host meet.
 *
 * A reservation is a file, and counts for as long as its executor holds a lock on it: the kernel
 * frees it however that process ends. A file is locked and complete before it gets its name, so
 * neither reading nor replacing it needs a lock.
 *
 * Methods throw `IOException` if the folder cannot be used. A bad file is only warned of.
 */
final class NodeDir(path: Path, warn: String => Unit) {
  import NodeDir._

  private val own = mutable.HashMap.empty[String, Entry]
  private val ids = mutable.HashMap.empty[String, String]
  private val warnedOf = mutable.HashSet.empty[Path]

  /** The reservations and drafts of the last listing, if that was slowed by other files. */
  @volatile private var amongLitter = Option.empty[List[Path]]

  /** The name of this executor's file for that GPU, whether or not it has been written. */
  def id(gpu: String): String = synchronized(ids.getOrElseUpdate(gpu, UUID.randomUUID.toString))

  def holds(gpu: String): Boolean = synchronized(own.contains(gpu))

  /** The folder's lock, or `None` if another process kept it for `waitMs`. */
  def lock(waitMs: Long): Option[Closeable] = {
    val deadline = System.nanoTime() + waitMs * 1000000
    val folder = open()
    var locked = false
    try {
      locked = folder.tryLock(shared = false)
      while (!locked && System.nanoTime() - deadline < 0) {
        Thread.sleep(LockPollMs)
        locked = folder.tryLock(shared = false)
      }
    } finally if (!locked) folder.close()
    if (locked) Some(folder) else None
  }

  /**
   * The other executors' reservations. What dead ones have left is deleted.
   *
   * @param quick a folder full of other files is not listed again, so an executor that has come since
   *   the last listing is missed. That is no basis for taking memory.
   */
  def others(quick: Boolean = false): Seq[Reservation] = {
    val files = amongLitter.filter(_ => quick).getOrElse(list())
    synchronized(files.flatMap(visit))
  }

  private def list(): List[Path] = {
    ensureFolder()
    val names = Option(path.toFile.list()).getOrElse(throw new IOException(s"cannot list $path"))
    val (named, litter) = names.partition(FileName.pattern.matcher(_).matches)
    val files = named.toList.map(path.resolve)
    amongLitter = Some(files).filter(_ => litter.length > MuchLitter)
    for (name <- litter.take(MaxWarnings); file <- Try(path.resolve(name)))
      synchronized(ignore(file, "it is not named like a reservation"))
    files
  }

  /** Replaces this executor's reservation on that GPU: if it has changed, or else for a beat. */
  def publish(reservation: Reservation): Unit = synchronized {
    val earlier = own.get(reservation.gpu)
    if (!earlier.exists(e =>
        e.reservation == reservation && System.nanoTime() - e.nanos < BeatNanos)) {
      ensureFolder()
      val beat = earlier.fold(0L)(_.beat + 1)
      val target = path.resolve(s"${id(reservation.gpu)}.json")
      val file = write(target, reservation.copy(beat = beat).encode)
      own(reservation.gpu) = Entry(reservation, beat, System.nanoTime(), target, file)
      earlier.foreach(_.file.close())
    }
  }

  def release(onGpu: String => Boolean): Unit = synchronized {
    for (gpu <- own.keys.toList.filter(onGpu); entry <- own.remove(gpu)) {
      discard(entry.path)
      entry.file.close()
    }
  }

  private def write(target: Path, bytes: Array[Byte]): OpenFile = {
    val draft = path.resolve(s"${UUID.randomUUID}.tmp")
    val file = OpenFile.create(draft)
    try {
      if (!file.tryLock(shared = false)) throw new IOException(s"another process locked $draft")
      file.write(bytes)
      file.chmod(ReadableByAll)
      Files.move(draft, target, StandardCopyOption.ATOMIC_MOVE)
      file
    } catch {
      case e: IOException =>
        file.close()
        discard(draft)
        throw e
    }
  }

  private def ensureFolder(): Unit = if (!Files.isDirectory(path, NOFOLLOW_LINKS)) open().close()

  private def open(): OpenFile = {
    val created = Files.notExists(path, NOFOLLOW_LINKS) && create()
    if (!Files.isDirectory(path, NOFOLLOW_LINKS)) throw new IOException(s"$path is not a folder")
    // Another user may have made it a moment ago, and be about to open it to all.
    if (!Files.isWritable(path)) Thread.sleep(CreationMs)
    val folder = OpenFile.existing(path)
    if (created) Try(folder.chmod(SharedByAll))
    folder
  }

  private def create(): Boolean =
    try {
      if (Files.notExists(path.getParent)) Files.createDirectories(path.getParent)
      Files.createDirectory(path)
      true
    } catch { case _: FileAlreadyExistsException => false }

  private def visit(file: Path): Option[Reservation] = file.getFileName.toString match {
    case FileName(_, _) if own.values.exists(_.path == file) => None
    case FileName(_, "tmp") =>
      // A draft is locked before it is written, and for as long as it has this name.
      if (Try(Files.size(file) > 0 && !read(file)._2).getOrElse(false)) discard(file)
      None
    case FileName(_, _) if !Files.isRegularFile(file, NOFOLLOW_LINKS) =>
      ignore(file, "it is not a plain file")
    case FileName(id, _) =>
      try readLive(file, None).map(_.copy(id = id))
      catch {
        // Any other fault is this process's, and must not make a neighbour vanish.
        case e: IOException if e.isInstanceOf[Reservation.Malformed] || !Files.isReadable(file) =>
          ignore(file, e.getMessage)
      }
    case _ => None
  }

  private def ignore(file: Path, why: String): Option[Reservation] = {
    if (warnedOf.size < MaxWarnings && Files.exists(file, NOFOLLOW_LINKS) && warnedOf.add(file))
      warn(s"Ignoring ${Reservation.plain(file.getFileName.toString)} in $path: $why")
    None
  }

  /** A file that has just been replaced is unlocked too. But the next one has another beat. */
  @tailrec
  private def readLive(
      path: Path,
      unlocked: Option[Reservation],
      tries: Int = MaxTries): Option[Reservation] = {
    val (bytes, locked) = read(path)
    val reservation = Reservation.decode(bytes)
    if (locked || tries == 0) Some(reservation)
    else if (!unlocked.contains(reservation)) readLive(path, Some(reservation), tries - 1)
    else {
      discard(path)
      None
    }
  }

  /** Its contents, and whether another process has it locked. */
  private def read(path: Path): (Array[Byte], Boolean) = {
    val file = OpenFile.existing(path)
    try file.read(Reservation.MaxBytes + 1) -> !file.tryLock(shared = true)
    finally file.close()
  }

  /** Another user's file cannot be deleted, and need not be. */
  private def discard(file: Path): Unit = Try(Files.deleteIfExists(file))
}

private object NodeDir {
  private final case class Entry(
      reservation: Reservation,
      beat: Long,
      nanos: Long,
      path: Path,
      file: OpenFile)

  private val FileName = """([0-9a-f-]{36})\.(json|tmp)""".r
  private val SharedByAll = Integer.parseInt("1777", 8)
  private val ReadableByAll = Integer.parseInt("644", 8)
  private val BeatNanos = 500 * 1000000L
  private val MaxTries = 5
  private val LockPollMs = 20L
  private val CreationMs = 500L
  private val MaxWarnings = 10
  private val MuchLitter = 1000
}
