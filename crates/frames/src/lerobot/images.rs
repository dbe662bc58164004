//! Images that are kept in the tables.
//!
//! Parquet gives one image only by decompressing its whole page, which is usually an episode. So an
//! episode's images are copied to a scratch file when the first of them is needed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use parquet::file::reader::FileReader;

use super::columns::{Leaf, with_file, wrong};
use super::store::Store;
use super::{Dataset, Result, Table};
use crate::cache::Row;
use crate::locked;

pub struct Images {
    /// Without it, or with its disk full, each image is read from its page.
    scratch: Option<Store>,
    /// The end of the scratch file. Holding it also keeps a second page out of memory.
    end: Mutex<usize>,
    copies: Mutex<HashMap<(usize, Row), Range<usize>>>,
}

impl Images {
    /// What a copied image's place takes. The map may be half empty, and is held twice as it grows.
    pub const BYTES_AN_IMAGE: usize = 3 * size_of::<((usize, Row), Range<usize>)>();

    pub fn new() -> Self {
        Self { scratch: Store::on_disk().ok(), end: Mutex::default(), copies: Mutex::default() }
    }

    /// The encoded image.
    pub fn get(
        &self,
        dataset: &Dataset,
        table: &Table,
        camera: usize,
        row: Row,
    ) -> Result<Vec<u8>> {
        if let Some(image) = self.copy(camera, row) {
            return Ok(image);
        }
        let mut end = locked(&self.end);
        if let Some(image) = self.copy(camera, row) {
            return Ok(image);
        }
        let run = &table.runs[table.runs.partition_point(|run| run.rows.end <= row)];
        with_file(&dataset.episode_of(row).table, |file| {
            let mut leaf =
                Leaf::open(&*file.get_row_group(run.group)?, &dataset.cameras[camera].name)?;
            (0..run.first).try_for_each(|_| leaf.bytes().map(drop))?;
            let (mut scratch, mut wanted) = (self.scratch.as_ref(), None);
            for each in run.rows.clone() {
                let Some(image) = leaf.bytes()? else { continue };
                if each == row {
                    wanted = Some(image.data().to_vec());
                }
                // Readers of other copies must not wait for the disk.
                let is_copied = locked(&self.copies).contains_key(&(camera, each));
                if !is_copied {
                    scratch = scratch.filter(|scratch| scratch.write(*end, image.data()).is_ok());
                    if scratch.is_some() {
                        locked(&self.copies).insert((camera, each), *end..*end + image.len());
                        *end += image.len();
                    }
                }
            }
            wanted.ok_or_else(|| wrong("the image is not embedded in the table".into()))
        })
    }

    fn copy(&self, camera: usize, row: Row) -> Option<Vec<u8>> {
        let place = locked(&self.copies).get(&(camera, row))?.clone();
        let mut image = vec![0; place.len()];
        self.scratch.as_ref()?.read(place.start, &mut image).ok()?;
        Some(image)
    }
}
