package gpuarbiter.host

import java.io.IOException
import java.nio.charset.StandardCharsets.UTF_8
import java.nio.file.{Files, Path, Paths}
import java.nio.file.LinkOption.NOFOLLOW_LINKS
import java.util.UUID

import scala.collection.mutable

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.device.Libc
import gpuarbiter.ledger.Standing

class NodeDirSuite extends TimedSuite {
  private val sampleText = new String(
    Files.readAllBytes(Paths.get(getClass.getResource("/reservation-v1.json").toURI)),
    UTF_8).trim

  private val sample = Reservation(
    "GPU-5d1c2f7e-8a43-4b6f-9c10-3e7a2b9d4f58",
    "app-20260314093000-0007",
    "nightly",
    "3",
    4121,
    "pid:[4026531836]",
    Standing.firm(7486 * MiB, 3787 * MiB),
    1032 * MiB)

  private def quiet(path: Path) = new NodeDir(path, fail(_))

  private def opened(path: Path) = {
    val dir = quiet(path)
    dir.lock(0).get.close()
    dir
  }

  private def read(dir: NodeDir) = dir.others().map(_.copy(id = "", beat = 0))

  private def files(path: Path) = path.toFile.listFiles().map(_.toPath).toSet

  private def newName(path: Path) = path.resolve(s"${UUID.randomUUID}.json")

  private def write(file: Path, text: String) = Files.write(file, text.getBytes(UTF_8))

  test("version 1 is written and read as the stored sample has it") {
    assert(new String(sample.encode, UTF_8) == sampleText)
    assert(Reservation.decode(sampleText.getBytes(UTF_8)) == sample)
    assert(Reservation.decode(sampleText.replace("{", """{"more":1,""").getBytes(UTF_8)) == sample)
  }

  test("a budget that follows use is written and read in optional fields") {
    val stuck = Some(Standing.Stuck(13, 14, Some(15), 17))
    val standing =
      Standing(900, 200, 3, 4, 5, 6, 11, 7, 13, 14, 8, 9, 10, midway = true, busy = true, 12, stuck)
    val following = sample.copy(standing = standing, user = "etl", beat = 16)
    assert(Reservation.decode(following.encode) == following)
  }

  test("a reservation that is replaced all the time is never missed") {
    TempFolder { path =>
      val (owner, reader) = (opened(path), quiet(path))
      owner.publish(sample)
      val writer =
        new Thread(() => (1L to 5000).foreach(n => owner.publish(sample.copy(strangerBytes = n))))
      writer.start()
      while (writer.isAlive) assert(reader.others().size == 1)
      assert(read(reader) == Seq(sample.copy(strangerBytes = 5000)))
    }
  }

  test("any application name fits in a file, and cannot forge a line of a log") {
    val name = Reservation.decode(sample.copy(applicationName = "\n\u20ac" * 9000).encode)
    assert(name.applicationName == " \u20ac" * 50)
  }

  test("peers see a reservation until it is released, however often they look") {
    TempFolder { path =>
      val (owner, peer) = (opened(path), quiet(path))
      owner.publish(sample)
      assert(read(owner).isEmpty)
      assert(Seq.fill(3)(read(peer)) == Seq.fill(3)(Seq(sample)))
      owner.publish(sample.copy(standing = Standing.firm(9000 * MiB, 0)))
      assert(read(peer).map(_.standing.budgetBytes) == Seq(9000 * MiB))
      owner.release(_ => true)
      assert(files(path).isEmpty)
    }
  }

  test("other users can read a reservation, and add their own but not remove it") {
    TempFolder { path =>
      opened(path).publish(sample)
      def mode(file: Path) =
        (Files.getAttribute(file, "unix:mode").asInstanceOf[Int] & 0xfff).toOctalString
      assert(mode(path) == "1777")
      assert(files(path).map(mode) == Set("644"))
    }
  }

  test("what a dead executor left counts for nothing, and is swept") {
    TempFolder { path =>
      val dir = opened(path)
      write(newName(path), sampleText)
      write(path.resolve(s"${UUID.randomUUID}.tmp"), sampleText.take(20))
      assert(read(dir).isEmpty && files(path).isEmpty)
    }
  }

  test("one process at a time has the folder's lock") {
    TempFolder { path =>
      val lock = quiet(path).lock(0).get
      assert(quiet(path).lock(50).isEmpty)
      lock.close()
      quiet(path).lock(0).get.close()
    }
  }

  private val badFiles = Seq[(String, String, Path => Path)](
    ("an empty file", "bad version", dir => write(newName(dir), "")),
    ("a truncated file", "not JSON", dir => write(newName(dir), sampleText.take(90))),
    ("a huge file", "larger than 4096", dir => write(newName(dir), sampleText + " " * (1 << 22))),
    ("deep nesting", "not JSON", dir => write(newName(dir), "[" * 4000)),
    ("other JSON", "bad version", dir => write(newName(dir), "[1]")),
    ("a newer version", "has version 2", dir => write(newName(dir), """{"version":2}""")),
    (
      "a negative budget",
      "bad budgetBytes",
      dir => write(newName(dir), sampleText.replace("7849639936", "-1"))),
    (
      "a budget that overflows",
      "bad budgetBytes",
      dir => write(newName(dir), sampleText.replace("7849639936", "9" * 30))),
    ("a foreign name", "not named like", dir => write(dir.resolve("notes.txt"), sampleText)),
    ("a folder", "not a plain file", dir => Files.createDirectory(newName(dir))),
    (
      "a symlink",
      "not a plain file",
      dir => Files.createSymbolicLink(newName(dir), write(dir.resolveSibling("a"), sampleText))),
    (
      "a pipe",
      "not a plain file",
      dir => Some(newName(dir)).filter(pipe => Libc.call("mkfifo", pipe.toString, 0x1ff) == 0).get)
  )

  for ((what, why, make) <- badFiles) test(s"$what gets one warning and is left alone") {
    TempFolder { path =>
      opened(path).publish(sample)
      val bad = make(path)
      val warnings = mutable.Buffer.empty[String]
      val dir = new NodeDir(path, warnings += _)
      assert(Seq.fill(2)(read(dir)) == Seq.fill(2)(Seq(sample)))
      assert(warnings.size == 1)
      assert(warnings.head.contains(why) && warnings.head.contains(bad.getFileName.toString))
      assert(Files.exists(bad, NOFOLLOW_LINKS))
    }
  }

  test("a folder full of other files gives ten warnings") {
    TempFolder { path =>
      opened(path).publish(sample)
      (1 to 200).foreach(n => write(path.resolve(s"$n"), ""))
      var warnings = 0
      assert(read(new NodeDir(path, _ => warnings += 1)) == Seq(sample))
      assert(warnings == 10)
    }
  }

  test("a quick look misses a newcomer only among a thousand other files, and is never stale") {
    for ((others, seen) <- Seq(1000 -> 2, 1001 -> 1)) TempFolder { path =>
      val (first, reader) = (opened(path), new NodeDir(path, _ => ()))
      (1 to others).foreach(n => write(path.resolve(s"$n"), ""))
      first.publish(sample)
      assert(reader.others().size == 1)
      first.publish(sample.copy(strangerBytes = 0))
      opened(path).publish(sample.copy(strangerBytes = 0))
      assert(reader.others(quick = true).map(_.strangerBytes) == Seq.fill(seen)(0L))
      assert(reader.others().size == 2)
    }
  }

  test("a symlink in place of the folder is refused") {
    TempFolder { path =>
      Files.createSymbolicLink(path, Files.createDirectory(path.resolveSibling("elsewhere")))
      assert(intercept[IOException](quiet(path).lock(0)).getMessage.contains("is not a folder"))
    }
  }
}
