//! Putting a user's words into a model's chat template, as Transformers does.

use jiff::Zoned;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use packmat_formats::chat::ChatTemplate;

use crate::{Result, invalid};

/// The steps that a template may take. Real ones need a few hundred, and a damaged one might never end.
const FUEL: u64 = 10_000_000;

/// The text of a conversation that has one turn of the user, up to where the model's answer begins.
pub(crate) fn first_turn(template: &ChatTemplate, words: &str) -> Result<String> {
    render(template, words).map_err(|error| invalid(format!("its chat template failed: {error}")))
}

fn render(template: &ChatTemplate, words: &str) -> Result<String, Error> {
    let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // MiniJinja can loop over `none`. Python cannot, and Qwen3-Coder's template tells by that whether there are tools.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_filter("tojson", to_plain_json);
    jinja.add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
    jinja.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &Zoned::now())
            .map_err(|error| failure(error.to_string()))
    });
    for (name, text) in &template.special_tokens {
        jinja.add_global(name.clone(), text);
    }
    let conversation = context! {
        messages => vec![context! { role => "user", content => words }],
        add_generation_prompt => true,
        tools => (),
        documents => (),
    };
    jinja.render_str(&without_generation_tags(&template.source), conversation)
}

/// Transformers has a block `generation`, which only marks the model's own turns for training. A block that is
/// always entered takes its place.
fn without_generation_tags(source: &str) -> String {
    let neutral = |from_tag: &str| {
        let tag = from_tag.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            name @ "generation" => from_tag.replacen(name, "if true", 1),
            name @ "endgeneration" => from_tag.replacen(name, "endif", 1),
            _ => from_tag.into(),
        }
    };
    Vec::from_iter(source.split("{%").map(neutral)).join("{%")
}

/// Jinja's `tojson` escapes what is special in HTML, and that of Transformers does not.
fn to_plain_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(Error::new(ErrorKind::InvalidOperation, "ensure_ascii is not implemented"));
    }
    let for_html = minijinja::filters::tojson(value, None, options)?.to_string();
    let unescaped = |part: &str| {
        ["<", ">", "&", "'"].into_iter().fold(part.to_owned(), |part, special| {
            part.replace(&format!(r"\u{:04x}", special.as_bytes()[0]), special)
        })
    };
    // An escaped backslash starts no escape.
    Ok(Vec::from_iter(for_html.split(r"\\").map(unescaped)).join(r"\\"))
}
