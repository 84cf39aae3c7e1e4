"""The Gaussian process's restricted likelihood (REML; Patterson and Thompson, 1971), and its maximum.

The targets have the covariance ``signal (K + alpha / w) + known noise``. The likelihood is that of their contrasts:
what no choice of the intercept and the trend's coefficients can change.
"""
