"""What a site installs and runs beside the plugin."""
