//! The built-in engines: definitions, templates and drivers.
