"""Models: each supplies the two conditionals of a time step, or the functions behind them."""
