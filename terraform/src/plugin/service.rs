//! Handles each call of the plugin protocol, by passing it to `normalize.rs`, `plan.rs` or `apply.rs`.

use std::cell::{OnceCell, RefCell};
use std::path::PathBuf;

use gpucloud_common::text::quoted;
use prost::Message;
use tokio::sync::{Notify, watch};
use tonic::Status;

use super::messages::*;
use super::wire;
use crate::apply::ResourceRunner;
use crate::data::{self, DataSource};
use crate::kind::Resolver;
use crate::normalize::AttributeError;
use crate::operation::{Operation, Result};
use crate::resources::{self, ResourceType};
use crate::session::{self, Session};
use crate::value::{Object, Value};
use crate::{object, plan, schema};

/// The private data that marks a resource from its import until its first update.
const IMPORTED: &[u8] = br#"{"imported":true}"#;

pub struct Service {
    resources: Vec<ResourceType>,
    sources: Vec<DataSource>,
    /// The resolver that is used while there is no session, such as while the provider's own arguments are unknown.
    resolver: Resolver,
    session: OnceCell<Session>,
    /// Becomes true when the user interrupts Terraform.
    stop: watch::Sender<bool>,
    pub closed: Notify,
}

/// Collects the errors and warnings of one call.
#[derive(Default)]
struct Report {
    errors: RefCell<Vec<Diagnostic>>,
    warnings: RefCell<Vec<String>>,
}

impl Report {
    /// Returns the outcome's value, or records its error under the title "Cannot VERB OBJECT".
    fn record<T>(&self, verb: &str, object: &str, outcome: Result<T>) -> Option<T> {
        match outcome {
            Ok(value) => Some(value),
            Err(failure) => {
                self.errors.borrow_mut().push(Diagnostic::failure(format!("Cannot {verb} {object}"), &failure));
                None
            }
        }
    }

    fn add_errors(&self, errors: impl IntoIterator<Item = AttributeError>) {
        self.errors.borrow_mut().extend(errors.into_iter().map(Diagnostic::attribute_error));
    }

    fn diagnostics(&self) -> Vec<Diagnostic> {
        let mut warnings = self.warnings.take();
        warnings.dedup();
        self.errors.take().into_iter().chain(warnings.into_iter().map(Diagnostic::warning)).collect()
    }

    fn diagnostics_reply(&self) -> DiagnosticsReply {
        DiagnosticsReply { diagnostics: self.diagnostics() }
    }

    fn with_state(&self, state: Option<Option<Object>>) -> StateReply {
        StateReply { state: state.map(DynamicValue::encode), diagnostics: self.diagnostics(), private: Vec::new() }
    }
}

fn decode<T: Message + Default>(request: &[u8]) -> Result<T> {
    T::decode(request).map_err(|error| Status::invalid_argument(error.to_string()))
}

impl Service {
    pub fn new() -> Self {
        Self {
            resources: resources::all(),
            sources: data::all(),
            resolver: Resolver::builtin(),
            session: OnceCell::new(),
            stop: watch::Sender::new(false),
            closed: Notify::new(),
        }
    }

    pub async fn call(&self, method: &str, request: &[u8]) -> Result<Vec<u8>> {
        let report = &Report::default();
        Ok(match method {
            "GetProviderSchema" => self.schemas().encode_to_vec(),
            "ValidateResourceConfig" => self.validate(decode(request)?, report)?.encode_to_vec(),
            "ValidateDataResourceConfig" => self.validate_data(decode(request)?, report)?.encode_to_vec(),
            "ConfigureProvider" => self.configure(decode(request)?, report).await.encode_to_vec(),
            "UpgradeResourceState" => self.upgrade(decode(request)?, report)?.encode_to_vec(),
            "ReadResource" => self.read(decode(request)?, report).await?.encode_to_vec(),
            "PlanResourceChange" => self.plan(decode(request)?, report).await?.encode_to_vec(),
            "ApplyResourceChange" => self.apply(decode(request)?, report).await?.encode_to_vec(),
            "ImportResourceState" => self.import(decode(request)?, report).await?.encode_to_vec(),
            "ReadDataSource" => self.read_data(decode(request)?, report).await?.encode_to_vec(),
            // The provider's arguments are checked in `ConfigureProvider`.
            "ValidateProviderConfig" => Vec::new(),
            "StopProvider" => {
                self.stop.send_replace(true);
                Vec::new()
            }
            "Shutdown" => {
                if let Some(session) = self.session.get() {
                    session.journal.close();
                }
                self.closed.notify_one();
                Vec::new()
            }
            _ => return Err(Status::unimplemented(method)),
        })
    }

    fn resource(&self, name: &str) -> Result<&ResourceType> {
        self.resources
            .iter()
            .find(|resource| resource.schema.type_name() == name)
            .ok_or_else(|| Status::not_found(name))
    }

    fn source(&self, name: &str) -> Result<&DataSource> {
        self.sources.iter().find(|source| source.schema.type_name() == name).ok_or_else(|| Status::not_found(name))
    }

    fn session(&self) -> Result<&Session> {
        let advice = "the provider's arguments are not known yet; apply what they depend on first, with -target";
        self.session.get().ok_or_else(|| Status::failed_precondition(advice))
    }

    fn runner<'a>(&'a self, resource: &'a ResourceType, report: &'a Report) -> Result<ResourceRunner<'a>> {
        Ok(ResourceRunner { session: self.session()?, resource, stop: &self.stop, warnings: &report.warnings })
    }

    fn schemas(&self) -> SchemasReply {
        SchemasReply {
            provider: wire::schema(&session::schema()).1,
            resources: self.resources.iter().map(|resource| wire::schema(&resource.schema)).collect(),
            data_sources: self.sources.iter().map(|source| wire::schema(&source.schema)).collect(),
        }
    }

    /// Returns the normalized configuration, or reports its errors and returns `None`.
    fn check_config(&self, schema: &schema::Schema, config: &DynamicValue, report: &Report) -> Option<Object> {
        let (normalized, errors) = schema.normalize(&config.object().unwrap_or_default(), &self.resolver);
        if errors.is_empty() {
            return Some(normalized);
        }
        report.add_errors(errors);
        None
    }

    fn validate(&self, request: ConfigRequest, report: &Report) -> Result<DiagnosticsReply> {
        let ResourceType { schema, api } = self.resource(&request.type_name)?;
        if let Some(wanted) = self.check_config(schema, &request.value, report) {
            report.add_errors(api.validate(&wanted).err());
        }
        Ok(report.diagnostics_reply())
    }

    fn validate_data(&self, request: ConfigRequest, report: &Report) -> Result<DiagnosticsReply> {
        self.check_config(&self.source(&request.type_name)?.schema, &request.value, report);
        Ok(report.diagnostics_reply())
    }

    async fn configure(&self, request: ConfigRequest, report: &Report) -> DiagnosticsReply {
        let config = self.check_config(&session::schema(), &request.value, report);
        if let Some(config) = config.filter(|config| config.values().all(Value::is_known))
            && let Some(session) = report.record("use", "the cloud", Session::open(&config).await)
        {
            self.session.get_or_init(|| session);
            report.record("use", "the cloud", self.warn_of_unrecorded(report).await);
        }
        report.diagnostics_reply()
    }

    /// Warns about resources that a killed apply created, and that the state may therefore lack.
    async fn warn_of_unrecorded(&self, report: &Report) -> Result {
        let mut ids = Vec::new();
        let mut directory = PathBuf::new();
        for entry in self.session()?.journal.abandoned("") {
            let Some([name, tenant, id]) = entry.outcome() else { continue };
            let resource = self.resource(&format!("gpucloud_{name}"))?;
            let ignored = Report::default();
            let state = object! { "tenant": tenant, "id": id.as_str() };
            if let Ok(None) = self.runner(resource, &ignored)?.read(&state).await {
                entry.remove()?;
            } else {
                ids.push(id);
                directory = entry.path().parent().map(PathBuf::from).unwrap_or_default();
            }
        }
        if !ids.is_empty() {
            report.warnings.borrow_mut().push(format!(
                "An apply that was killed made {}, which the state may lack. Apply the same configuration to add them \
                 to the state. To keep them outside Terraform instead, remove {}.",
                ids.join(", "),
                directory.display()
            ));
        }
        Ok(())
    }

    fn upgrade(&self, request: UpgradeRequest, report: &Report) -> Result<StateReply> {
        let schema = &self.resource(&request.type_name)?.schema;
        let stored =
            serde_json::from_slice(&request.raw.json).ok().and_then(|json| Value::from_json(json).into_object());
        let state = match stored {
            Some(state) if request.version == 0 => Ok(Some(schema.conform(&state))),
            _ => Err(Status::failed_precondition(
                "a later release of the provider wrote its state; upgrade the provider",
            )),
        };
        Ok(report.with_state(report.record("read", &request.type_name, state)))
    }

    async fn read(&self, request: Instance, report: &Report) -> Result<StateReply> {
        let resource = self.resource(&request.type_name)?;
        let state = request.state.object().unwrap_or_default();
        let found = match self.runner(resource, report) {
            Ok(runner) => {
                runner.session.journal.forget(state["id"].text());
                runner.read(&state).await
            }
            // Without a session, the state is returned as it is.
            Err(_) => Ok(Some(state)),
        };
        let reply = report.with_state(report.record("read", &request.type_name, found));
        Ok(StateReply { private: request.private, ..reply })
    }

    async fn plan(&self, request: ChangeRequest, report: &Report) -> Result<PlanReply> {
        let resource = self.resource(&request.type_name)?;
        let Some(config) = request.config.object() else {
            return Ok(PlanReply { state: Some(DynamicValue::encode(None)), ..PlanReply::default() });
        };
        let prior = request.prior.object();
        let outcome = self.make_plan(resource, prior.as_ref(), &config, request.private == IMPORTED, report).await;
        let mut planned = PlanReply::default();
        if let Some(plan) = report.record("plan", &request.type_name, outcome) {
            planned.state = Some(DynamicValue::encode(Some(plan.state)));
            planned.requires_replace = plan.replaced_for.into_iter().map(Path::to).collect();
            report.add_errors(plan.errors);
            report.warnings.borrow_mut().extend(plan.warnings);
        }
        Ok(PlanReply { diagnostics: report.diagnostics(), ..planned })
    }

    /// Plans a change. With a session, ids are resolved first, and the plan is checked against the cloud.
    async fn make_plan(
        &self,
        ResourceType { schema, api }: &ResourceType,
        prior: Option<&Object>,
        config: &Object,
        is_imported: bool,
        report: &Report,
    ) -> Result<plan::Plan> {
        let Some(session) = self.session.get() else {
            return Ok(plan::plan(schema, prior, config, is_imported, &self.resolver));
        };
        // A resource whose configuration names no tenant stays in the tenant that it is in.
        let mut config_in_tenant = config.clone();
        if let Some(prior) = prior
            && config["tenant"].is_null()
        {
            config_in_tenant.set("tenant", prior["tenant"].clone());
        }
        for object in prior.into_iter().chain([&config_in_tenant]) {
            session.journal.forget(object["id"].text());
            session.look_up_names(schema, object).await?;
        }
        let mut plan = plan::plan(schema, prior, config, is_imported, &session.resolver.borrow());
        if let Some(client) = session.client_for(&config_in_tenant).await?
            && plan.errors.is_empty()
        {
            let operation = Operation::new(session, client, &report.warnings);
            plan.errors.extend(api.check_plan(&operation, &plan.wanted, &plan.changed).await.err());
        }
        Ok(plan)
    }

    async fn apply(&self, request: ChangeRequest, report: &Report) -> Result<ApplyReply> {
        let runner = self.runner(self.resource(&request.type_name)?, report)?;
        let (verb, (state, outcome)) = match (request.prior.object(), request.next.object()) {
            (None, planned) => ("create", runner.create(&planned.unwrap_or_default()).await),
            (Some(prior), Some(planned)) => ("update", runner.update(&prior, &planned).await),
            (Some(prior), None) => ("delete", runner.delete(&prior).await),
        };
        report.record(verb, &request.type_name, outcome);
        Ok(ApplyReply { state: DynamicValue::encode(state), diagnostics: report.diagnostics() })
    }

    async fn import(&self, ImportRequest { type_name, id }: ImportRequest, report: &Report) -> Result<ImportReply> {
        let resource = self.resource(&type_name)?;
        let found = async {
            let state = self.runner(resource, report)?.read(&resource.api.parse_import_id(id.trim())).await?;
            let form = resource.api.import_id_format();
            state.ok_or_else(|| Status::not_found(format!("there is no {}; an import's id is {form}", quoted(&id))))
        };
        let instance = report.record("import", &type_name, found.await).map(|state| Instance {
            type_name,
            state: DynamicValue::encode(Some(state)),
            private: IMPORTED.to_vec(),
        });
        Ok(ImportReply { instance, diagnostics: report.diagnostics() })
    }

    async fn read_data(&self, request: ConfigRequest, report: &Report) -> Result<StateReply> {
        let source = self.source(&request.type_name)?;
        let config = request.value.object().unwrap_or_default();
        let read = async {
            let session = self.session()?;
            session.look_up_names(&source.schema, &config).await?;
            let (wanted, errors) = source.schema.normalize(&config, &session.resolver.borrow());
            if let Some((_, error)) = errors.into_iter().next() {
                return Err(error.into());
            }
            let Some((client, _)) = session.client_for(&config).await? else {
                return Err(Status::not_found("there is no such tenant"));
            };
            let found = (source.read)(&client, &wanted).await?;
            Ok(Some(source.schema.refresh_state(&config, &wanted, &found)))
        };
        Ok(report.with_state(report.record("read", &request.type_name, read.await)))
    }
}
