"""Who may do what. With no tokens the server is for this machine alone; with any, every request needs one."""
