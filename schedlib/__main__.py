from schedlib.cli import main

raise SystemExit(main())
