"""Work dirs: TVM's JSON database, handled so that nothing is lost. See docs/work-dirs.md."""
