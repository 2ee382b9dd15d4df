EXAMPLES = "  dicomprep demo"


def command() -> None:
    """Take the sample phantoms from DICOM to a pretrained ResNet."""
    from dicomprep.demo import run_demo

    run_demo()
