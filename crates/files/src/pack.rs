//! From a request to pack to a converted model and its options.

use std::path::{Path, PathBuf};

use packmat_console::output::spare_inputs;
use packmat_formats::side_files::SENTENCEPIECE_FILE;
use packmat_formats::{Conversion, OpenOptions, checkpoint, gemma, gguf, open_calibration};
use packmat_tensor::{BitsPerWeight, Density, Encoding, Error, PackOptions, Store};

use crate::names::{hint, matches_nothing};
use crate::origin::Origin;
use crate::output::is_whole_model;
use crate::packing::{Calibration, Consumer, Packing};
use crate::reading::{is_array, open, read_file};
use crate::{CalibrationChoice, CodecChoice, Interface, Job, PackSummary};

/// What is packed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Source {
    /// Anything that [`packmat_formats::open`] reads.
    Path(PathBuf),
    /// A model as it was opened. Like one at a path, it may be packed onto its own file.
    Model(Store),
    /// Tensors from anywhere. None of the store's [`sources`](Store::sources) may be replaced.
    Tensors(Store),
}

/// Compresses weights into an `.sbs` or a GGUF file. [`PackOptions`] says what each choice of codecs does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pack {
    /// The weights.
    pub source: Source,
    /// A GGUF file if its name ends in `.gguf`, and otherwise an `.sbs` file. Only a dry run can do without one.
    pub output: Option<PathBuf>,
    /// The codec of the weight matrices. Without one they get `i8`, or `q8_0` in a GGUF file, or `sfp` for gemma.cpp.
    pub codec: Option<CodecChoice>,
    /// In place of a codec, the most bits per weight that a mix of the trellis codecs, or of ggml's types, may take on average.
    pub bits: Option<BitsPerWeight>,
    /// In place of either, the most bytes that the file of such a mix may have.
    pub size: Option<u64>,
    /// Globs with the codecs of the tensors that they match. The last match wins.
    pub tensor: Vec<(String, Encoding)>,
    /// Globs of the matrices that become block-sparse, with the share of blocks that they keep.
    pub prune: Vec<(String, Density)>,
    /// Globs of the matrices that are `[in, out]`, and so are stored transposed.
    pub transpose: Vec<String>,
    /// By default, a language model calibrates itself for the codecs below 8 bits. That takes minutes.
    pub calibration: CalibrationChoice,
    /// Text files that it reads besides its own samples then, each up to 8,192 tokens.
    pub calibration_text: Vec<PathBuf>,
    /// Whether to write a Gemma 2 or 3 model that gemma.cpp loads.
    pub gemma: bool,
    /// The SentencePiece file to store for gemma.cpp.
    pub tokenizer: Option<PathBuf>,
    /// Whether to encode and report, but keep no file.
    pub dry_run: bool,
    /// How the source and the calibration are read.
    pub reading: OpenOptions,
    #[doc(hidden)]
    pub interface: Interface,
}

impl Pack {
    /// From one path to another, with the default options.
    pub fn new(source: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self { output: Some(output.into()), ..Self::of(Source::Path(source.into())) }
    }

    /// With the default options, and no output yet.
    pub fn of(source: Source) -> Self {
        Self {
            source,
            output: None,
            codec: None,
            bits: None,
            size: None,
            tensor: Vec::new(),
            prune: Vec::new(),
            transpose: Vec::new(),
            calibration: CalibrationChoice::Automatic,
            calibration_text: Vec::new(),
            gemma: false,
            tokenizer: None,
            dry_run: false,
            reading: OpenOptions::default(),
            interface: Interface::Rust,
        }
    }

    /// Opens the source, and converts it for the program that the output is for.
    ///
    /// # Errors
    ///
    /// It fails if the options do not go together, if an input cannot be read or converted, if a glob matches nothing, and
    /// if the output would replace an input other than the source's own file.
    pub fn prepare(self) -> Result<Job<PackSummary>, Error> {
        let consumer = self.consumer()?;
        let mut store = self.open()?;
        let mut notes = store.notes().to_vec();
        self.spare_inputs(&store)?;
        if let Some(folder) = self.source_path() {
            store = self.calibration.remove_from(store, folder)?;
        }
        if let Some(path) = &self.tokenizer {
            store.insert_file(SENTENCEPIECE_FILE, read_file(path)?);
        }
        let mut model = self.convert(store, consumer, &mut notes)?;
        notes.append(&mut model.notes);
        self.check_globs(&model.store, consumer)?;
        model.store = self.transposed(model.store)?;
        let (choice, texts) = (&self.calibration, &self.calibration_text);
        let calibration = Calibration::new(
            choice,
            texts,
            &model.store,
            &model.options,
            self.is_only_arrays(),
            self.interface,
            &mut notes,
        )?;
        if let Some(CodecChoice::Recipe(recipe)) = self.codec {
            recipe.apply(&mut model, matches!(calibration, Calibration::Own(_)))?;
        }
        let packing = Packing {
            store: model.store,
            options: model.options,
            output: self.output.filter(|_| !self.dry_run),
            consumer,
            calibration,
            notes,
            interface: self.interface,
        };
        packing.into_job()
    }

    /// It fails if the options do not go together.
    fn consumer(&self) -> Result<Consumer, Error> {
        let [output, dry_run, gemma, prune, transpose, tokenizer, calibration, text] = [
            "output",
            "dry_run",
            "gemma",
            "prune",
            "transpose",
            "tokenizer",
            "calibration",
            "calibration_text",
        ]
        .map(|name| self.interface.option(name));
        let sizes = [
            ("codec", self.codec.is_some()),
            ("bits", self.bits.is_some()),
            ("size", self.size.is_some()),
        ];
        let given = sizes.iter().filter(|(_, is_given)| *is_given);
        let sizes = Vec::from_iter(given.map(|(name, _)| self.interface.option(name)));
        let recipe =
            if let Some(CodecChoice::Recipe(recipe)) = self.codec { Some(recipe) } else { None };
        // Without a name, only a recipe tells that the file would be llama.cpp's.
        let by_name =
            self.output.as_deref().map(Consumer::of).or(recipe.map(|_| Consumer::LlamaCpp));
        Err(Error::wrong_options(match by_name {
            _ if self.output.is_none() && !self.dry_run => {
                format!("{output} is needed, unless {dry_run} is given")
            }
            _ if sizes.len() > 1 => format!("{} cannot be used with {}", sizes[0], sizes[1]),
            _ if !self.calibration_text.is_empty()
                && self.calibration != CalibrationChoice::Automatic =>
            {
                format!("{text} cannot be used with {calibration}")
            }
            Some(Consumer::Packmat) if recipe.is_some() => format!(
                "one of llama.cpp's mixtures of types needs an output whose name ends in .gguf; an .sbs file takes {} or {}",
                self.interface.option("bits"),
                self.interface.option("size")
            ),
            _ if self.tokenizer.is_some() && !self.gemma => format!("{tokenizer} needs {gemma}"),
            _ if !self.gemma => return Ok(by_name.unwrap_or(Consumer::Packmat)),
            _ if !self.prune.is_empty() => format!("{prune} cannot be used with {gemma}"),
            _ if !self.transpose.is_empty() => format!("{transpose} cannot be used with {gemma}"),
            Some(Consumer::LlamaCpp) => format!("{gemma} writes an .sbs file, not a GGUF file"),
            _ => return Ok(Consumer::GemmaCpp),
        }))
    }

    fn one_codec(&self) -> Option<Encoding> {
        if let Some(CodecChoice::One(codec)) = self.codec { Some(codec) } else { None }
    }

    fn is_only_arrays(&self) -> bool {
        match &self.source {
            Source::Path(path) => is_array(path),
            Source::Tensors(tensors) => tensors.files().next().is_none(),
            Source::Model(_) => false,
        }
    }

    fn source_path(&self) -> Option<&Path> {
        if let Source::Path(path) = &self.source { Some(path) } else { None }
    }

    fn open(&self) -> Result<Store, Error> {
        match &self.source {
            Source::Model(store) | Source::Tensors(store) => {
                Ok(store.clone().with_notes(Vec::new()))
            }
            Source::Path(path) => {
                let mut reading = self.reading.clone();
                if let Some(Encoding::Fixed16(format)) = self.one_codec() {
                    reading.lyra_fixed16.get_or_insert(format);
                }
                open(path, &reading, self.interface)
            }
        }
    }

    /// A file may be packed onto itself, but no other input may be replaced.
    fn spare_inputs(&self, store: &Store) -> Result<(), Error> {
        let Some(output) = self.output.as_deref().filter(|_| !self.dry_run) else { return Ok(()) };
        spare_inputs(output, self.calibration.file())?;
        spare_inputs(output, self.calibration_text.iter().chain(&self.tokenizer))?;
        if matches!(self.source, Source::Tensors(_)) || !is_whole_model(output, store) {
            spare_inputs(output, store.sources())?;
        }
        Ok(())
    }

    fn convert(
        &self,
        mut store: Store,
        consumer: Consumer,
        notes: &mut Vec<String>,
    ) -> Result<Conversion, Error> {
        let options = self.options()?;
        if consumer == Consumer::LlamaCpp {
            return gguf::convert(&store, &options);
        }
        let is_for_trellis = matches!(options.named_codec(), Some(Encoding::Trellis(_)));
        if is_for_trellis
            && consumer == Consumer::Packmat
            && Origin::of(&store)? == Some(Origin::GemmaCpp)
        {
            // gemma.cpp cannot read the result anyway, and its stacked matrices could not be split
            // once they are trellis-coded.
            store = gemma::to_hugging_face(&store)?;
            notes.push(
                "gemma.cpp has no trellis codecs, so the tensors get Hugging Face's names".into(),
            );
        }
        let mut converted = checkpoint::for_packing(&store, &options)?;
        if consumer == Consumer::GemmaCpp {
            notes.append(&mut converted.notes);
            converted = gemma::convert(&converted.store, &converted.options)?;
        }
        Ok(converted)
    }

    fn transposed(&self, source: Store) -> Result<Store, Error> {
        if self.transpose.is_empty() {
            return Ok(source);
        }
        if Origin::of(&source)?.is_some() {
            return Err(Error::invalid(format!(
                "a model of llama.cpp or gemma.cpp must keep its layout, so {} needs {} first",
                self.interface.option("transpose"),
                self.interface.unpack_to_hugging_face()
            )));
        }
        checkpoint::transposed(&source, &self.transpose)
    }

    fn options(&self) -> Result<PackOptions, Error> {
        let mut options =
            self.one_codec().into_iter().fold(PackOptions::default(), PackOptions::codec);
        options = self.bits.into_iter().fold(options, PackOptions::bits);
        // A recipe's size is known only once the model is converted.
        let of_recipe = matches!(self.codec, Some(CodecChoice::Recipe(_))).then_some(u64::MAX);
        options = self.size.or(of_recipe).into_iter().fold(options, PackOptions::size);
        for (glob, encoding) in &self.tensor {
            options = options.tensor(glob, *encoding);
        }
        for (glob, density) in &self.prune {
            options = options.prune(glob, *density);
        }
        if let Some(path) = self.calibration.file() {
            options = options.calibration(open_calibration(path, &self.reading)?);
        }
        let is_lone_array = self.source_path().is_some_and(is_array);
        Ok(if is_lone_array { options.lone_array() } else { options })
    }

    /// Packing would refuse these too, but without a hint.
    fn check_globs(&self, store: &Store, consumer: Consumer) -> Result<(), Error> {
        let wanted = |encoding| if encoding == Encoding::Keep { "tensor" } else { "float tensor" };
        let overrides = self.tensor.iter().map(|(glob, encoding)| (glob, wanted(*encoding)));
        let of_matrices = self.prune.iter().map(|(glob, _)| glob).chain(&self.transpose);
        let mut globs = overrides.chain(of_matrices.map(|glob| (glob, "float matrix")));
        let Some((glob, wanted)) = globs.find(|(glob, _)| matches_nothing(store, glob)) else {
            return Ok(());
        };
        let error = Error::invalid(format!("no {wanted} matches {glob:?}"));
        if consumer == Consumer::LlamaCpp && gguf::is_model(store) {
            return Err(
                error.with_advice("the names are llama.cpp's, such as \"blk.0.ffn_down.weight\"")
            );
        }
        let error = error.with_advice(hint(store, glob, self.interface));
        Err(self.source_path().into_iter().fold(error, Error::in_file))
    }
}
