"""The release, for the layers that must not import the package's interface."""

VERSION = "0.1.0"
