"""The models as users call them. A forecast is prepared, run and assembled, once each."""
