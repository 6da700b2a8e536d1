"""Used by more than one of front end, core and worker, which never import each other."""
