from olane.plugins.cli.main import main

main()
