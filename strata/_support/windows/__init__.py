"""All that is done in a way of Windows' own. `../linux` has the same modules, and says what they are for."""
