from glideway.cli.main import main

main()
