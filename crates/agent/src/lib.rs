//! The process inside each pod: probes, actions and supervision.
