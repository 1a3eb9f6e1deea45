"""Methods that train in the null space of the old tasks' inputs: LRFR, Adam-NSCL and AdNS."""
