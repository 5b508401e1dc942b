"""How the appliance is reached over HTTP."""
