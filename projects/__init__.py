"""The RDNet paper's systems that lie outside the plugin. They are not in the wheel."""
