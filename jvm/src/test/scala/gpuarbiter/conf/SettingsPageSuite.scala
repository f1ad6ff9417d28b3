package gpuarbiter.conf

import gpuarbiter.{Pages, TimedSuite}

class SettingsPageSuite extends TimedSuite {
  test("the settings reference is current") {
    Pages.assertTable("settings.md", "Setting", "Default", "Meaning")(Setting.all.map(s =>
      Seq(s"`${s.key}`", s.shownDefault, s.doc)))
  }
}
