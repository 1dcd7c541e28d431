"""Phones and emulators, driven over adb."""
