"""Models that are sums of parts: trends, seasons, cycles, regressions, ARIMA and factors."""
