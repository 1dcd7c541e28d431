"""AndroidWorld: through its library and adb, or through its stock HTTP server."""
