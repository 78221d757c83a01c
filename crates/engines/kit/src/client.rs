//! How `ashlar connect` talks to an engine.

/// An engine's client program and its URLs.
#[derive(Clone, Copy)]
pub struct Client {
    /// The `serviceKind`s of the definitions that this client fits, in lower case. Add-ons count too.
    pub service_kinds: &'static [&'static str],
    pub program: Program,
    pub ports: Ports,
    /// Whether a URL names the user. Otherwise it has only the password.
    pub url_has_user: bool,
    /// What follows the port in a URL.
    pub url_path: &'static str,
}

/// What runs in the pod with the words that follow `ashlar connect NAME --`.
#[derive(Clone, Copy)]
pub enum Program {
    /// A client that has a prompt.
    Interactive {
        /// The names of the program. The user's words may start with one.
        names: &'static [&'static str],
        /// A shell script that starts the client with its own arguments. It has `$user`, `$password` and `$port`.
        script: &'static str,
        /// Flags that always come first.
        flags: &'static [&'static str],
        /// The flag that takes a statement. Without one, the words are passed on as they are.
        statement_flag: Option<&'static str>,
    },
    /// Tools without a prompt, whose names start with `prefix`. Other words are arguments for `default`.
    Tools { prefix: &'static str, default: &'static str },
    /// The image has no client, so the words are a command of their own.
    None,
}

/// The ports that clients use.
#[derive(Clone, Copy)]
pub enum Ports {
    /// The container's first port, with the scheme of its URL.
    First { scheme: &'static str, tls_scheme: &'static str },
    /// Each port with the scheme of its URL.
    Fixed { plain: &'static [(&'static str, u16)], tls: &'static [(&'static str, u16)] },
}
