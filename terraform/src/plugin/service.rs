//! The protocol's calls.

use std::cell::{OnceCell, RefCell};

use prost::Message;
use tokio::sync::{Notify, watch};
use tonic::Status;

use super::messages::*;
use super::wire;
use crate::apply::Run;
use crate::data::{self, Source};
use crate::job::{Job, Result};
use crate::kind::Lexicon;
use crate::meaning::Fault;
use crate::resources::{self, Declared};
use crate::session::{self, Session};
use crate::value::{Object, Value};
use crate::{object, plan, schema};

/// A resource's private data, from its import until its first update.
const IMPORTED: &[u8] = br#"{"imported":true}"#;

pub struct Service {
    resources: Vec<Declared>,
    sources: Vec<Source>,
    /// For as long as there is no session. There is none while the provider's own arguments are unknown.
    lexicon: Lexicon,
    session: OnceCell<Session>,
    stop: watch::Sender<bool>,
    pub closed: Notify,
}

/// What one call has to tell the user.
#[derive(Default)]
struct Report {
    errors: RefCell<Vec<Diagnostic>>,
    warnings: RefCell<Vec<String>>,
}

impl Report {
    fn check<T>(&self, verb: &str, what: &str, outcome: Result<T>) -> Option<T> {
        let note = |failure: &Status| {
            self.errors.borrow_mut().push(Diagnostic::failure(format!("Cannot {verb} {what}"), failure))
        };
        outcome.inspect_err(note).ok()
    }

    fn faults(&self, faults: impl IntoIterator<Item = Fault>) {
        self.errors.borrow_mut().extend(faults.into_iter().map(Diagnostic::fault));
    }

    fn diagnostics(&self) -> Vec<Diagnostic> {
        let mut warnings = self.warnings.take();
        warnings.dedup();
        self.errors.take().into_iter().chain(warnings.into_iter().map(Diagnostic::warning)).collect()
    }

    fn verdict(&self) -> Verdict {
        Verdict { diagnostics: self.diagnostics() }
    }

    fn with_state(&self, state: Option<Option<Object>>) -> StateReply {
        StateReply { state: state.map(DynamicValue::of), diagnostics: self.diagnostics(), private: Vec::new() }
    }
}

fn decode<T: Message + Default>(request: &[u8]) -> Result<T> {
    T::decode(request).map_err(|error| Status::invalid_argument(error.to_string()))
}

impl Service {
    pub fn new() -> Self {
        let (resources, sources, lexicon) = (resources::all(), data::all(), Lexicon::builtin());
        Self {
            resources,
            sources,
            lexicon,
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
            // Its arguments are checked when it is configured.
            "ValidateProviderConfig" => Vec::new(),
            "StopProvider" => {
                self.stop.send_replace(true);
                Vec::new()
            }
            "Shutdown" => {
                self.session.get().inspect(|session| session.journal.close());
                self.closed.notify_one();
                Vec::new()
            }
            _ => return Err(Status::unimplemented(method)),
        })
    }

    fn resource(&self, name: &str) -> Result<&Declared> {
        self.resources.iter().find(|it| it.schema.type_name() == name).ok_or_else(|| Status::not_found(name))
    }

    fn source(&self, name: &str) -> Result<&Source> {
        self.sources.iter().find(|it| it.schema.type_name() == name).ok_or_else(|| Status::not_found(name))
    }

    fn session(&self) -> Result<&Session> {
        let advice = "the provider's arguments are not known yet; apply what they depend on first, with -target";
        self.session.get().ok_or_else(|| Status::failed_precondition(advice))
    }

    fn run<'a>(&'a self, resource: &'a Declared, report: &'a Report) -> Result<Run<'a>> {
        Ok(Run { session: self.session()?, resource, stop: &self.stop, warnings: &report.warnings })
    }

    fn schemas(&self) -> Schemas {
        Schemas {
            provider: wire::schema(&session::schema()).1,
            resources: self.resources.iter().map(|it| wire::schema(&it.schema)).collect(),
            data_sources: self.sources.iter().map(|it| wire::schema(&it.schema)).collect(),
        }
    }

    fn check_config(&self, schema: &schema::Schema, config: &DynamicValue, report: &Report) -> Option<Object> {
        let (meaning, faults) = schema.meaning(&config.object().unwrap_or_default(), &self.lexicon);
        let is_sound = faults.is_empty();
        report.faults(faults);
        is_sound.then_some(meaning)
    }

    fn validate(&self, request: Named, report: &Report) -> Result<Verdict> {
        let Declared { schema, calls } = self.resource(&request.type_name)?;
        report.faults(self.check_config(schema, &request.value, report).and_then(|wanted| calls.check(&wanted).err()));
        Ok(report.verdict())
    }

    fn validate_data(&self, request: Named, report: &Report) -> Result<Verdict> {
        self.check_config(&self.source(&request.type_name)?.schema, &request.value, report);
        Ok(report.verdict())
    }

    async fn configure(&self, request: Named, report: &Report) -> Verdict {
        let config = self.check_config(&session::schema(), &request.value, report);
        if let Some(config) = config.filter(|config| config.values().all(Value::is_known))
            && let Some(session) = report.check("use", "the cloud", Session::open(&config).await)
        {
            self.session.get_or_init(|| session);
            report.check("use", "the cloud", self.mention_strays(report).await);
        }
        report.verdict()
    }

    async fn mention_strays(&self, report: &Report) -> Result {
        let mut strays = Vec::new();
        for entry in self.session()?.journal.abandoned("") {
            let Some([name, tenant, id]) = entry.outcome() else { continue };
            let (resource, quiet) = (self.resource(&format!("gpucloud_{name}"))?, Report::default());
            match self.run(resource, &quiet)?.read(&object! { "tenant": tenant, "id": id.as_str() }).await {
                Ok(None) => entry.remove()?,
                _ => strays.push((id, entry.path().parent().map(std::path::Path::to_owned).unwrap_or_default())),
            }
        }
        report.warnings.borrow_mut().extend(strays.first().map(|(_, directory)| {
            format!(
                "An apply that was killed made {}, which the state may lack. Applying the same configuration takes them \
                 up. If you keep them outside Terraform, remove {}.",
                Vec::from_iter(strays.iter().map(|(id, _)| id.as_str())).join(", "),
                directory.display()
            )
        }));
        Ok(())
    }

    fn upgrade(&self, request: Upgrade, report: &Report) -> Result<StateReply> {
        let schema = &self.resource(&request.type_name)?.schema;
        let state =
            serde_json::from_slice(&request.raw.json).ok().and_then(|json| Value::from_json(json).into_object());
        let state = state.filter(|_| request.version == 0).map(|state| Some(schema.shape(&state)));
        let refusal =
            || Status::failed_precondition("a later release of the provider wrote its state; upgrade this one");
        Ok(report.with_state(report.check("read", &request.type_name, state.ok_or_else(refusal))))
    }

    async fn read(&self, request: Instance, report: &Report) -> Result<StateReply> {
        let (resource, state) = (self.resource(&request.type_name)?, request.state.object().unwrap_or_default());
        let found = match self.run(resource, report) {
            Ok(run) => {
                run.session.journal.forget(state["id"].text());
                run.read(&state).await
            }
            Err(_) => Ok(Some(state)),
        };
        Ok(StateReply {
            private: request.private,
            ..report.with_state(report.check("read", &request.type_name, found))
        })
    }

    async fn plan(&self, request: Transition, report: &Report) -> Result<Planned> {
        let (Declared { schema, calls }, prior) = (self.resource(&request.type_name)?, request.prior.object());
        let Some(config) = request.config.object() else {
            return Ok(Planned { state: Some(DynamicValue::of(None)), ..Planned::default() });
        };
        let plan =
            |lexicon: &Lexicon| plan::plan(schema, prior.as_ref(), &config, request.private == IMPORTED, lexicon);
        let planning = async {
            let Some(session) = self.session.get() else { return Ok(plan(&self.lexicon)) };
            // Without a tenant of its own, it stays in the one that it is in.
            let home = prior.as_ref().filter(|_| config["tenant"].is_null()).unwrap_or(&config);
            let config = config.clone().with(object! { "tenant": home["tenant"].clone() });
            for object in prior.iter().chain([&config]) {
                session.journal.forget(object["id"].text());
                session.learn_names(schema, object).await?;
            }
            let mut plan = plan(&session.lexicon.borrow());
            if let Some(client) = session.client_for(&config).await?.filter(|_| plan.faults.is_empty()) {
                let job = Job::new(session, client, &report.warnings);
                plan.faults.extend(calls.review(&job, &plan.wanted, &plan.changed).await.err());
            }
            Ok(plan)
        };
        let mut planned = Planned::default();
        if let Some(plan) = report.check("plan", &request.type_name, planning.await) {
            planned.state = Some(DynamicValue::of(Some(plan.state)));
            planned.requires_replace = plan.replaced_for.into_iter().map(Path::to).collect();
            report.faults(plan.faults);
            report.warnings.borrow_mut().extend(plan.warnings);
        }
        Ok(Planned { diagnostics: report.diagnostics(), ..planned })
    }

    async fn apply(&self, request: Transition, report: &Report) -> Result<Applied> {
        let run = self.run(self.resource(&request.type_name)?, report)?;
        let (verb, (state, outcome)) = match (request.prior.object(), request.next.object()) {
            (None, planned) => ("create", run.create(&planned.unwrap_or_default()).await),
            (Some(prior), Some(planned)) => ("update", run.update(&prior, &planned).await),
            (Some(prior), None) => ("delete", run.delete(&prior).await),
        };
        report.check(verb, &request.type_name, outcome);
        Ok(Applied { state: DynamicValue::of(state), diagnostics: report.diagnostics() })
    }

    async fn import(&self, Import { type_name, id }: Import, report: &Report) -> Result<Imported> {
        let resource = self.resource(&type_name)?;
        let found = async {
            let state = self.run(resource, report)?.read(&resource.calls.locate(id.trim())).await?;
            let form = resource.calls.import_form();
            state.ok_or_else(|| {
                Status::not_found(format!(
                    "there is no {}; an import's id is {form}",
                    gpucloud_common::text::quoted(&id)
                ))
            })
        };
        let instance = report.check("import", &type_name, found.await).map(|state| Instance {
            type_name,
            state: DynamicValue::of(Some(state)),
            private: IMPORTED.to_vec(),
        });
        Ok(Imported { instance, diagnostics: report.diagnostics() })
    }

    async fn read_data(&self, request: Named, report: &Report) -> Result<StateReply> {
        let (source, config) = (self.source(&request.type_name)?, request.value.object().unwrap_or_default());
        let read = async {
            let session = self.session()?;
            session.learn_names(&source.schema, &config).await?;
            let (wanted, faults) = source.schema.meaning(&config, &session.lexicon.borrow());
            faults.into_iter().try_for_each(|(_, fault)| Err(fault))?;
            let client =
                session.client_for(&config).await?.ok_or_else(|| Status::not_found("there is no such tenant"))?;
            let found = (source.read)(&client.0, &wanted).await?;
            Ok(Some(source.schema.refreshed(&config, &wanted, &found)))
        };
        Ok(report.with_state(report.check("read", &request.type_name, read.await)))
    }
}
