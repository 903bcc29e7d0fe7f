from normkit._cli import main

main()
