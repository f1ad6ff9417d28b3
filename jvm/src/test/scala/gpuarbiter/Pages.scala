package gpuarbiter

import java.nio.charset.StandardCharsets.UTF_8
import java.nio.file.{Files, Paths}

import org.scalatest.Assertions.assert

/** Keeps tables in docs/ true to the code. `make docs` rewrites them. */
object Pages {

  /** The table is the one on the page that has these headings. */
  def assertTable(name: String, headings: String*)(rows: Seq[Seq[Any]]): Unit = {
    val path = Paths.get("../docs", name)
    def page = new String(Files.readAllBytes(path), UTF_8)
    def line(cells: Seq[Any]) = cells.mkString("| ", " | ", " |\n")
    val header = line(headings) + "|---" * headings.size + "|\n"
    assert(page.contains(header), s"$name has no such table")
    val (before, table) = page.splitAt(page.indexOf(header))
    val expected = before + header + rows.map(line).mkString + table.drop(table.indexOf("\n\n") + 1)
    if (sys.env.contains("GPU_ARBITER_WRITE_DOCS")) Files.write(path, expected.getBytes(UTF_8))
    assert(page == expected, "Run `make docs`.")
  }
}
