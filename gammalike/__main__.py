from gammalike.cli.app import main

main()
