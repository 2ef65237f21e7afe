from snugfit.cli.app import main

main()
