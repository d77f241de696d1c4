"""scikit-learn estimators for classification, regression and survival analysis."""
