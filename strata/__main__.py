from strata._cli import main

raise SystemExit(main())
