from dicomprep.cli import main

main()
