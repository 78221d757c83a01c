//! The custom resources that Ashlar serves, with their names and labels.
