from phasesplit_app.cli.main import main

main()
