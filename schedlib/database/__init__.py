"""Work dirs: TVM's JSON database, read and written so that nothing is lost. See docs/work-dirs.md."""
