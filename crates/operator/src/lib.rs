//! The loop that runs the planners against a real API server.
