//! Named objects: what every resource needs for lookup, unique names and paging.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use gpucloud_common::Rejection;
use gpucloud_common::ids::MAX_NAME_LENGTH;
use gpucloud_common::text::quoted;
use smol_str::SmolStr;

pub trait Object {
    type Id: Ord + Clone + for<'a> From<&'a str>;
    /// For messages.
    const NOUN: &str;
    /// The gcloudctl command that lists these.
    const LISTED_BY: &str;

    fn id(&self) -> Self::Id;
    fn name(&self) -> &str;
    /// Names are unique within a scope, and nothing can be found from outside its own.
    fn scope(&self) -> &str;
}

/// Implements [`Object`] for a record with a field `id`. The closure gives its name and its scope.
macro_rules! impl_object {
    ($record:ty, $id:ty, $noun:literal, $listed_by:literal, |$binding:ident| ($name:expr, $scope:expr)) => {
        impl $crate::Object for $record {
            type Id = $id;
            const NOUN: &str = $noun;
            const LISTED_BY: &str = $listed_by;

            fn id(&self) -> $id {
                self.id.clone()
            }
            fn name(&self) -> &str {
                let $binding = self;
                $name
            }
            #[allow(unused_variables, reason = "some are the whole cloud's")]
            fn scope(&self) -> &str {
                let $binding = self;
                $scope
            }
        }
    };
}
pub(crate) use impl_object;

/// Takes a member out of an index, which keeps no empty set.
pub(crate) fn remove_from_index<K: Ord, V: Ord>(index: &mut BTreeMap<K, BTreeSet<V>>, key: &K, member: &V) {
    if index.get_mut(key).is_some_and(|members| members.remove(member) && members.is_empty()) {
        index.remove(key);
    }
}

/// The scope of objects that belong to the whole cloud.
pub const CLOUD: &str = "";

pub struct Table<T: Object> {
    /// Boxed, since a tree moves its values about and leaves room for more.
    by_id: BTreeMap<T::Id, Box<T>>,
    by_name: BTreeMap<(SmolStr, SmolStr), T::Id>,
}

impl<T: Object> Default for Table<T> {
    fn default() -> Self {
        Self { by_id: BTreeMap::new(), by_name: BTreeMap::new() }
    }
}

/// Also for what is there but is not the caller's to see.
pub fn not_found<T: Object>(key: &str) -> Rejection {
    Rejection::not_found(format!("there is no {} {}; `gcloudctl {}` shows them", T::NOUN, quoted(key), T::LISTED_BY))
}

fn name_key(scope: &str, name: &str) -> (SmolStr, SmolStr) {
    (scope.into(), name.into())
}

impl<T: Object> Table<T> {
    pub fn get(&self, id: &T::Id) -> Option<&T> {
        self.by_id.get(id).map(Box::as_ref)
    }

    /// Its id, name and scope must stay as they are.
    pub(crate) fn get_mut(&mut self, id: &T::Id) -> Option<&mut T> {
        self.by_id.get_mut(id).map(Box::as_mut)
    }

    /// By an id that was valid a moment ago.
    pub fn require(&self, id: &str) -> Result<&T, Rejection> {
        self.get(&id.into()).ok_or_else(|| Rejection::not_found(format!("the {} {id} has been deleted", T::NOUN)))
    }

    /// By a name or an id that a user gave.
    pub fn find(&self, scope: &str, name_or_id: &str) -> Result<&T, Rejection> {
        let key = name_or_id.trim();
        let named = || self.get(self.by_name.get(&name_key(scope, key))?);
        self.get(&key.into()).or_else(named).filter(|object| object.scope() == scope).ok_or_else(|| not_found::<T>(key))
    }

    /// Fails if another object has this one's name.
    pub fn check_name(&self, object: &T) -> Result<(), Rejection> {
        match self.by_name.get(&name_key(object.scope(), object.name())) {
            Some(holder) if *holder != object.id() => Err(Rejection::already_exists(format!(
                "the {} {} already exists; choose another name, or delete it first",
                T::NOUN,
                quoted(object.name())
            ))),
            _ => Ok(()),
        }
    }

    /// `wanted`, or if that is taken, it with a number added.
    pub(crate) fn find_free_name(&self, scope: &str, wanted: &str) -> String {
        let stem: String = wanted.chars().take(MAX_NAME_LENGTH - 7).collect();
        let mut names = [wanted.to_owned()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
        names.find(|name| !self.by_name.contains_key(&name_key(scope, name))).unwrap_or_default()
    }

    pub(crate) fn put(&mut self, object: T) {
        let id = object.id();
        let name = name_key(object.scope(), object.name());
        if let Some(old) = self.by_id.insert(id.clone(), object.into()) {
            self.by_name.remove(&name_key(old.scope(), old.name()));
        }
        self.by_name.insert(name, id);
    }

    pub(crate) fn remove(&mut self, id: &T::Id) -> Option<T> {
        let object = self.by_id.remove(id)?;
        self.by_name.remove(&name_key(object.scope(), object.name()));
        Some(*object)
    }

    /// Removes the matching objects. This looks at the whole table.
    pub(crate) fn remove_where(&mut self, matches: impl Fn(&T) -> bool) {
        let ids: Vec<T::Id> = self.all().filter(|object| matches(object)).map(T::id).collect();
        for id in &ids {
            self.remove(id);
        }
    }

    pub(crate) fn remove_scope(&mut self, scope: &str) {
        let ids: Vec<T::Id> = self.in_scope(scope, "").map(T::id).collect();
        for id in &ids {
            self.remove(id);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.by_id.values().map(Box::as_ref)
    }

    /// A scope's objects in the order of their names, from the first whose name is not below `first`.
    pub fn in_scope<'a>(&'a self, scope: &'a str, first: &str) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let names = self.by_name.range((Bound::Included(name_key(scope, first)), Bound::Unbounded));
        names.take_while(move |((other, _), _)| other == scope).filter_map(|(_, id)| self.get(id))
    }
}
