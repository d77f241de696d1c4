# The named data sets. README.md in this directory describes the fields.

breast_cancer:
  title: Breast Cancer Wisconsin (Diagnostic), as bundled with scikit-learn
  credit: W. Wolberg, O. Mangasarian and N. Street; UCI, doi:10.24432/C5DW2B
  licence: CC BY 4.0
  target: diagnosis
  classes: {"0": malignant, "1": benign}

phantoms:
  title: Synthetic head phantoms, drawn from a seed; not medical data
  credit: elmtorch
  licence: MIT

wisconsin:
  title: Breast Cancer Wisconsin (Original)
  credit: W. H. Wolberg, University of Wisconsin Hospitals; UCI, doi:10.24432/C5HP4Z
  licence: CC BY 4.0
  target: class
  columns: [id, clump_thickness, cell_size_uniformity, cell_shape_uniformity, marginal_adhesion,
            epithelial_cell_size, bare_nuclei, bland_chromatin, normal_nucleoli, mitoses, class]
  classes: {"2": benign, "4": malignant}
  releases:
    - file: breast-cancer-wisconsin.data
      url: https://archive.ics.uci.edu/ml/machine-learning-databases/breast-cancer-wisconsin/breast-cancer-wisconsin.data
      checksum: sha256:402c585309c399237740f635ef9919dc512cca12cbeb20de5e563a4593f22b64
      positive: "4"

pima:
  title: Pima Indians Diabetes
  credit: National Institute of Diabetes and Digestive and Kidney Diseases, donated by V. Sigillito
  licence: not established
  target: class
  columns: [pregnancies, glucose, blood_pressure, skin_thickness, insulin, bmi, pedigree, age, class]
  classes: {"0": no diabetes, "1": diabetes, tested_negative: no diabetes, tested_positive: diabetes}
  releases:
    - file: pima-indians-diabetes.data  # UCI no longer offers it
      checksum: sha256:06f5b7c2cd7bca686fda4f92eab5f61e7ff6426a9acefa2e3dda04fc54293cf5
      positive: "1"
    - file: diabetes.arff
      url: https://openml.org/data/v1/download/37/diabetes.arff
      checksum: md5:3cbaa3e54586aa88cf6aacb4033e4470  # the one that OpenML publishes
      positive: tested_positive

statlog:
  title: Statlog (Heart)
  credit: UCI, doi:10.24432/C57303
  licence: CC BY 4.0
  target: disease
  columns: [age, sex, chest_pain, resting_pressure, cholesterol, fasting_sugar, resting_ecg, max_heart_rate,
            exercise_angina, st_depression, st_slope, vessels, thal, disease]
  classes: {"1": absent, "2": present}
  releases:
    - file: heart.dat
      url: https://archive.ics.uci.edu/ml/machine-learning-databases/statlog/heart/heart.dat
      checksum: sha256:f5f3b4204c285bafadd85cb735f38b47689f2be7047feb172dcbeab648110bf9
      positive: "2"

hepatitis:
  title: Hepatitis
  credit: G. Gong, via B. Cestnik; UCI, doi:10.24432/C5Q59J
  licence: CC BY 4.0
  target: class
  columns: [class, age, sex, steroid, antivirals, fatigue, malaise, anorexia, liver_big, liver_firm,
            spleen_palpable, spiders, ascites, varices, bilirubin, alk_phosphate, sgot, albumin, protime,
            histology]
  classes: {"1": die, "2": live}
  releases:
    - file: hepatitis.data
      url: https://archive.ics.uci.edu/ml/machine-learning-databases/hepatitis/hepatitis.data
      checksum: sha256:9971f9d18abb4fc9dd6749eefb0f864b36fa7bdd59f54188c0b148a5c28214bc
      positive: "1"

cleveland:
  title: Heart Disease (Cleveland)
  credit: A. Janosi, W. Steinbrunn, M. Pfisterer and R. Detrano; UCI, doi:10.24432/C52P4X
  licence: CC BY 4.0
  target: disease
  columns: [age, sex, chest_pain, resting_pressure, cholesterol, fasting_sugar, resting_ecg, max_heart_rate,
            exercise_angina, st_depression, st_slope, vessels, thal, disease]
  releases:
    - file: processed.cleveland.data
      url: https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/processed.cleveland.data
      checksum: sha256:a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8
