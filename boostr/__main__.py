from boostr.cli import main

main()
