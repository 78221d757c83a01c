//! Go templates, as engine definitions use them.
