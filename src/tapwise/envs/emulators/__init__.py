"""Emulators in Docker containers, for any environment that is driven over adb."""
