//! All that the runtime knows about kinds.

use ashlar_kinds::{AnyObject, Key, Kind};

use crate::{Cache, Context, Family, Priority, Settings, Store};

/// How one kind is watched, cached and reconciled.
pub struct Registration {
    pub kind: Kind,
    /// The objects are reconciled only while this family of controllers is turned on.
    pub family: Family,
    pub cache: Cache,
    /// Whether the key is reconciled at all. Once this is false, the runtime forgets the object's history.
    pub needs_reconcile: fn(&Store, &Key, &Settings) -> bool,
    /// Runs the controller once. The object may be absent or malformed.
    pub reconcile: fn(&mut Context, &Key),
    /// The priority of an object that has changed. The flag says whether this process has reconciled it before.
    pub priority: fn(&dyn AnyObject, bool) -> Priority,
    /// Whether the object's first writes have to wait at [`Priority::Unbuilt`].
    pub is_unbuilt: fn(&Store, &dyn AnyObject) -> bool,
    /// The objects are small, come in thousands and belong to no instance. They are listed in large pages, and each
    /// keeps its priority from one reconcile to the next.
    pub is_bulk: bool,
    /// The kind that users must rename when the name of an object that this controller creates is taken.
    pub named_after: Kind,
    /// None for a kind that others define.
    pub custom_resource: Option<CustomResource>,
}

/// What an installation and the command line need to know about a kind that Ashlar serves.
pub struct CustomResource {
    /// The other controllers run while this CRD is not installed. A new kind needs that: Helm adds no CRD in an
    /// upgrade.
    pub is_optional: bool,
    pub readiness: Readiness,
    /// The other kinds that the controller needs. The operator's watches and its ClusterRole follow from these.
    pub uses: &'static [(Kind, Access)],
}

/// What a controller does with a kind. Each includes `Read`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Read,
    Create,
    Patch,
    Delete,
    /// Create, patch and delete.
    Manage,
    /// Patch the subresource `resize`.
    Resize,
}

/// How the status of a kind shows that an object is ready.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    /// There is nothing to wait for.
    Exists,
    /// The phase is `Running` or `Stopped` for the current generation, and the pods are ready.
    Running,
    /// The condition `Ready` holds for the current generation.
    Ready,
    /// As `Ready`, and the pods are ready.
    ReadyWithPods,
    /// The phase is `Available` for the current generation. Any other is a failure.
    Available,
    /// The phase is `Succeed`. Any other end is a failure.
    Succeeded,
    /// The phase is `Finished` for the current generation.
    Finished,
    /// The condition `Ready` holds, whatever the generation. The phase `Failed` is final.
    ReadyOrFailed,
}

/// The registrations of all kinds. Every [`Kind`] has exactly one.
pub struct Registry(Vec<Registration>);

/// A kind has no registration, or has two.
#[derive(Debug, thiserror::Error)]
#[error("the kind {0} is registered {1} times, and must be once")]
pub struct RegistryError(Kind, usize);

impl Registry {
    /// Fails unless each kind is registered exactly once.
    pub fn new(mut registrations: Vec<Registration>) -> Result<Self, RegistryError> {
        for &kind in Kind::ALL {
            let count = registrations.iter().filter(|registration| registration.kind == kind).count();
            if count != 1 {
                return Err(RegistryError(kind, count));
            }
        }
        registrations.sort_by_key(|registration| registration.kind);
        Ok(Self(registrations))
    }

    pub fn get(&self, kind: Kind) -> &Registration {
        &self.0[kind as usize]
    }

    /// An empty store that caches each kind as it is registered.
    pub fn store(&self) -> Store {
        Store::new(self.0.iter().map(|registration| registration.cache).collect())
    }

    /// The kinds that Ashlar serves.
    pub fn custom_resources(&self) -> impl Iterator<Item = (&Registration, &CustomResource)> {
        self.0.iter().filter_map(|registration| Some((registration, registration.custom_resource.as_ref()?)))
    }

    /// Whether the family needs a watch of the kind.
    pub fn reads(&self, family: Family, kind: Kind) -> bool {
        self.readers(family, kind).next().is_some()
    }

    /// Whether the family must stop while the kind has no CRD. Otherwise such a kind simply has no objects.
    pub fn requires(&self, family: Family, kind: Kind) -> bool {
        let is_optional = self.get(kind).custom_resource.as_ref().is_some_and(|resource| resource.is_optional);
        !is_optional && !kind.is_of_snapshots() && self.readers(family, kind).any(|reader| !reader.is_optional)
    }

    fn readers(&self, family: Family, kind: Kind) -> impl Iterator<Item = &CustomResource> {
        self.custom_resources().filter_map(move |(registration, resource)| {
            let is_reader = registration.kind == kind || resource.uses.iter().any(|(used, _)| *used == kind);
            (registration.family == family && is_reader).then_some(resource)
        })
    }
}
