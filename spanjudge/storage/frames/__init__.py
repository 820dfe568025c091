"""Users' tables of spans and results in pandas. The store's own machinery needs none of this."""
