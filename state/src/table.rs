//! A table of named objects, which gives every resource lookup, unique names and paging.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use gpucloud_common::Rejection;
use gpucloud_common::ids::MAX_NAME_LENGTH;
use gpucloud_common::text::quoted;
use smol_str::SmolStr;

pub trait Object {
    type Id: Ord + Clone + for<'a> From<&'a str>;
    /// What messages call such an object.
    const NOUN: &str;
    /// The gcloudctl command that lists such objects.
    const LISTED_BY: &str;

    fn id(&self) -> Self::Id;
    fn name(&self) -> &str;
    /// Names are unique within a scope, and an object cannot be found from outside its scope.
    fn scope(&self) -> &str;
}

/// Implements [`Object`] for a record with a field `id`. The closure gives the record's name and scope.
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
            #[allow(unused_variables, reason = "some objects belong to the whole cloud")]
            fn scope(&self) -> &str {
                let $binding = self;
                $scope
            }
        }
    };
}
pub(crate) use impl_object;

/// Removes a member from an index, and the key too if that was its last member.
pub(crate) fn remove_from_index<K: Ord, V: Ord>(index: &mut BTreeMap<K, BTreeSet<V>>, key: &K, member: &V) {
    if index.get_mut(key).is_some_and(|members| members.remove(member) && members.is_empty()) {
        index.remove(key);
    }
}

/// The scope of objects that belong to the whole cloud.
pub const CLOUD: &str = "";

pub struct Table<T: Object> {
    /// The objects are boxed, because a B-tree moves its values and leaves unused room in its nodes.
    by_id: BTreeMap<T::Id, Box<T>>,
    by_name: BTreeMap<(SmolStr, SmolStr), T::Id>,
}

impl<T: Object> Default for Table<T> {
    fn default() -> Self {
        Self { by_id: BTreeMap::new(), by_name: BTreeMap::new() }
    }
}

/// Returns the rejection for an object that does not exist, or that the caller may not see.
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

    /// The caller must not change the object's id, name or scope.
    pub(crate) fn get_mut(&mut self, id: &T::Id) -> Option<&mut T> {
        self.by_id.get_mut(id).map(Box::as_mut)
    }

    /// Looks up an id that was valid when the request was checked.
    pub fn require(&self, id: &str) -> Result<&T, Rejection> {
        self.get(&id.into()).ok_or_else(|| Rejection::not_found(format!("the {} {id} has been deleted", T::NOUN)))
    }

    /// Looks up a name or an id that a user gave.
    pub fn find(&self, scope: &str, name_or_id: &str) -> Result<&T, Rejection> {
        let key = name_or_id.trim();
        let named = || self.get(self.by_name.get(&name_key(scope, key))?);
        self.get(&key.into()).or_else(named).filter(|object| object.scope() == scope).ok_or_else(|| not_found::<T>(key))
    }

    /// Fails if another object in the same scope has this object's name.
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

    /// Returns `wanted`, with a number added if that name is taken.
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

    /// Returns a scope's objects in the order of their names, starting at the name `first`.
    pub fn in_scope<'a>(&'a self, scope: &'a str, first: &str) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let names = self.by_name.range((Bound::Included(name_key(scope, first)), Bound::Unbounded));
        names.take_while(move |((other, _), _)| other == scope).filter_map(|(_, id)| self.get(id))
    }
}
