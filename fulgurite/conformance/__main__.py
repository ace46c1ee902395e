from fulgurite.conformance.command import main

raise SystemExit(main())
