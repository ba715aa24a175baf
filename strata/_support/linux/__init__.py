"""All that is done in a way of Linux's own. `../windows` has the same modules, with the same names."""
