//! The ashlar command.
