"""The matplotlib figures. Each ``plot_*`` function draws values that a section has computed."""
