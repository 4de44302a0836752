from dualcast.cli import main

raise SystemExit(main())
